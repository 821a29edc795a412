"""Pictures of measurements. Import them late, since matplotlib is slow to load."""
