"""Making a masked model fast at inference."""
