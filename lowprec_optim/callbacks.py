"""Callbacks for Trainer and Lightning."""
