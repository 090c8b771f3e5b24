"""What every process needs: errors, seeding, supervised children and safe files."""
