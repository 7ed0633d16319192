"""What the command line and the web page say, and what they read from people, whatever the layout.

Names and causes in these sentences are users' text. A view must still escape them.
"""
