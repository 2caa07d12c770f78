"""What reads tables of clips, exclusion lists and vocabularies, behind the public modules."""
