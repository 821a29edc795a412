"""What each backend computes and refuses: dense, packed and paged attention, and norm_rope."""
