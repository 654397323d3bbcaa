"""The two engines that write replies."""
