"""Bad input exits 2 before step 1, with one message, and harms nothing."""

from harness import Case, contents


class BadInputTest(Case):
    def test_a_bad_config_is_named_once_and_leaves_no_folder(self):
        cases = [
            (["model.hiden=8"], "model.hiden", "model.hidden"),
            (["model.heads=5"], "model.heads=5", "model.hidden=24", "such as 4"),
            (["runtime.timeout_seconds=1e10"], "runtime.timeout_seconds"),
            (["model.dropout=1"], "model.dropout"),
            (["model.norm=deep"], "model.norm", "deepnorm"),
            (
                ["pipeline.schedule=interleaved", "pipeline.chunks=7"],
                "14 stages",
                "pipeline.chunks",
            ),
            (["pipeline.data_parallel=3"], "pipeline.data_parallel=3"),
            (["model.hidden=16384", "model.heads=64", "model.encoder_layers=9000"], "memory"),
            (["runtime.memory_gib=0.0001"], "memory"),
            (["--data=nowhere"], "nowhere", "prepare"),
            (["--gradients=nowhere/file"], "--gradients"),
            (["--config=nowhere.txtpb"], "nowhere.txtpb"),
            (["train.microbatch_tokens=2"], "train.microbatch_tokens"),
        ]
        for keys, *words in cases:
            with self.subTest(keys=keys):
                self.assert_refused(self.training("never", *keys), *words, ranks=2)
                self.assertFalse((self.folder / "never").exists())

    def test_one_rank_short_of_memory_ends_all(self):
        ranks = [([], []), ([], ["runtime.memory_gib=0.0001"])]
        self.assert_refused(self.training("never"), "memory", "rank 1", ranks=ranks)

    def test_a_hint_is_given_only_when_it_is_near(self):
        for key, hinted in (
            ("train.gradient_noise=3", False),
            ("train.lr=1", True),
            ("--dta=x", True),
        ):
            result = self.assert_refused(self.training("never", key), "--help")
            self.assertEqual("did you mean" in result.stderr, hinted, result.stderr)

    def test_a_config_file_is_blamed_by_line(self):
        (self.folder / "typo.txtpb").write_text("model {\n  hiden: 8\n}\n")
        self.assert_refused(self.training("never", "--config=typo.txtpb"), "typo.txtpb:2", "hidden")

    def test_what_contradicts_the_checkpoint_leaves_it_alone(self):
        self.train("run")
        self.prepare("reversed", "--langs=en-de")
        before = contents(self.folder / "run")
        cases = [
            ("model.hidden=48", "model.hidden is 48", "24"),
            ("model.decoder_layers=7", "model.decoder_layers"),
            ("train.seed=2", "train.seed"),
            ("--data=reversed", "--data=reversed", "checkpoint"),
            ("--data=synthetic", "another vocabulary"),
            ("pipeline.partition=1,1", "pipeline.partition"),
        ]
        for key, *words in cases:
            with self.subTest(key=key):
                self.assert_refused(self.training("run", "train.steps=9", key), *words, ranks=2)
                self.assertTrue(contents(self.folder / "run") == before)

    def test_sides_of_unequal_length_are_both_named(self):
        self.train("scored", "train.steps=0")
        score = ["score", "--model=scored", "--src=train.de", "--tgt=valid.en"]
        result = self.assert_refused(score, "train.de", "valid.en", "36", "12", ranks=2)
        self.assertEqual(result.stdout, "")
        ranks = [([], ["--tgt=train.en"]), ([], ["--src=valid.de"])]
        self.assert_refused(score, "another input", ranks=ranks)

    def test_a_folder_without_a_checkpoint_is_no_model(self):
        self.assert_refused(["export", "--model=data", "--out=never"], "no checkpoint")

    def test_ranks_that_differ_are_named(self):
        self.prepare("other", "--langs=en-de")
        for key, what in (("optimizer.lr=0.1", "config"), ("--data=other", "data")):
            words = f"has another {what} than rank 0"
            self.assert_refused(
                self.training("never"), "rank 1", words, ranks=[([], []), ([], [key])]
            )

    def test_a_folder_that_the_ranks_do_not_share_is_refused(self):
        ranks = [([], []), ([], ["--out=elsewhere"])]
        self.assert_refused(self.training("here"), "rank 1", "shared file system", ranks=ranks)

    def test_lone_copies_from_srun_are_told_the_flag(self):
        slurm = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}
        self.assert_refused(self.training("never"), "--mpi=pmix", env=slurm)
        self.deeppipe("--version", env=slurm)
        self.deeppipe("prepare", "--train=train", "--langs=de-en", "--out=alone", env=slurm)

    def test_a_job_that_was_given_gpus_does_not_train_on_cpus_unasked(self):
        slurm = {"SLURM_JOB_GPUS": "0,1", "CUDA_VISIBLE_DEVICES": ""}
        self.assert_refused(self.training("never", "runtime.device=auto"), "SLURM gave", env=slurm)
        self.train("asked", env=slurm)

    def test_every_command_has_help_with_an_example(self):
        overview = self.deeppipe("--help").stdout
        commands = [line.split()[0] for line in overview.splitlines() if line.startswith("  ")]
        self.assertIn("train", commands)
        for name in commands:
            example = self.deeppipe(name, "--help").stdout.partition("Example:")[2]
            self.assertIn(f"deeppipe {name}", example)
