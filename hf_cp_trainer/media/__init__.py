"""Images, video and audio before the decoder: the towers that encode them, their merge with the text, and mRoPE."""
