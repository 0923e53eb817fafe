"""Find out why a draft's acceptance is low: from its files, and then by trying likely causes."""
