"""Admission by what can be played: who is listening, and whether one more may."""
