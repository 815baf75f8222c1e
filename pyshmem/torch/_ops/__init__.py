"""Differentiable operations on tensors that are split over ranks."""
