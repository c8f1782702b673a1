"""Finds and seeds the random generators that a user's code holds, and checks that samples are repeatable."""
