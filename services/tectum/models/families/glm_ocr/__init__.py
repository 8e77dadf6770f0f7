"""GLM-OCR: a variant of Qwen's tower, on a decoder with sandwich norms."""
