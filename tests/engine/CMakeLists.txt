deeppipe_test(engine deeppipe_engine)
