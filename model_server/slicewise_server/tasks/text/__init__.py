"""Tasks that label text: classification, entities and question answering."""
