"""This course's own content: its lessons' exercises, the track, hand-outs and marking."""
