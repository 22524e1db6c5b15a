# The model's batches come from engine/'s Feed.
deeppipe_test(model deeppipe_engine)
