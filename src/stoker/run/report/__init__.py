"""`stoker report`: a table and plots that compare runs."""
