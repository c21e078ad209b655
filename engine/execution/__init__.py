"""Running a step's plan on a device, or on several ranks."""
