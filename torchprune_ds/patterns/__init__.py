"""What a unit is, and how many units are kept."""
