"""What a slow link needs: its measurement, and compression."""
