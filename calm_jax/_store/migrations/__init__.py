"""All that knows of earlier releases: what they stored, brought up to date as it is read."""
