"""Online training without Ray: write replies, judge them, and make pairs of them."""
