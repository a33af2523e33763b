"""What some architectures need beside the toy sizes, to be built for classification or question answering."""

OVERRIDES = {}
