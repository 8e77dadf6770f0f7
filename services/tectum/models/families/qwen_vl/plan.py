from tectum.models.towers.qwen.plan import QwenVlPlanner

load_planner = QwenVlPlanner
