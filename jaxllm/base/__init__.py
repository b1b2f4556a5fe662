"""What every other folder may use: errors, option declarations, JSON files, host facts and progress bars."""
