from tectum.models.towers.qwen.tower import QwenVlTower

load_tower = QwenVlTower
