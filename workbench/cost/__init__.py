"""What a step must cost in bytes and FLOPs, what the machine allows, and where the time really goes."""
