"""What runs inside each rank: its marks, its beats, the channel, the judge's seat, timeouts and the ending."""
