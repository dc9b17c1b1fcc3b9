"""Translates other trainers' flags and YAML recipes into adaptgrit's own flags."""
