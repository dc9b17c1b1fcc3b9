"""Exports a run in formats that other tools load: a merged model and a PEFT adapter."""
