"""Engines that run autoregressive models."""
