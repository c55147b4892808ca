"""Histories, profiles and the catalogue in Redis: raw ids and times, never a model's codes."""
