deeppipe_test(infer deeppipe_infer)
