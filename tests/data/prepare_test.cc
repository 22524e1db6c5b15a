// Raw text in all its forms, through `prepare`, to the examples that training and scoring read.
#include "data/prepare/prepare.h"

#include <gmock/gmock.h>
#include <sched.h>
#include <sentencepiece_trainer.h>
#include <zlib.h>

#include <fstream>
#include <map>
#include <string>
#include <vector>

#include "data/batching/shuffle.h"
#include "data/corpus.h"
#include "data/corpus_file.h"
#include "data/corpus_folder.h"
#include "data/scoring_input.h"
#include "data/text/text.h"
#include "data/vocabulary.h"
#include "runtime/error.h"
#include "runtime/io/files.h"
#include "tests/support/temp_folder.h"

namespace deeppipe {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using Files = std::map<std::string, std::string>;

const std::string kGerman = "Ein Bär läuft.\nZwei Vögel singen laut.\nDer Hund schläft.\n";
const std::string kEnglish = "A bear runs.\nTwo birds sing loudly.\nThe dog sleeps.\n";
const std::string kTable =
    "Ein Bär läuft.\tA bear runs.\nZwei Vögel singen laut.\tTwo birds sing loudly.\n"
    "Der Hund schläft.\tThe dog sleeps.\n";
const std::string kReversedTable =
    "A bear runs.\tEin Bär läuft.\nTwo birds sing loudly.\tZwei Vögel singen laut.\n"
    "The dog sleeps.\tDer Hund schläft.\n";

std::string Replaced(std::string text, const std::string& from, const std::string& to) {
  for (size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size()) {
    text.replace(at, from.size(), to);
  }
  return text;
}

// Lines of made-up words. Two texts with one seed have lines of equal word counts.
std::string Babble(int lines, uint64_t seed, char first_letter) {
  std::string text;
  for (int line = 0; line < lines; ++line) {
    for (uint64_t i = 0, words = 2 + MixWords(seed, line) % 20; i < words; ++i) {
      const uint64_t word = MixWords(line, i);
      text += {char(first_letter + word % 7), char(first_letter + (word >> 8) % 7), ' '};
    }
    text += '\n';
  }
  return text;
}

Files Contents(const fs::path& folder) {
  Files files;
  for (const auto& entry : fs::directory_iterator(folder)) {
    files[entry.path().filename()] = entry.is_directory() ? "" : ReadFile(entry, 1 << 26);
  }
  return files;
}

std::string Refusal(FunctionRef<void()> action) {
  try {
    action();
  } catch (const UserError& error) {
    return error.what();
  }
  return "no refusal";
}

Example At(const Examples& examples, int64_t index) {
  Example example;
  examples.AppendTo(index, example);
  return example;
}

class PrepareTest : public ::testing::Test {
 protected:
  // A name that ends in .gz is compressed.
  void Write(const Files& files) const {
    for (const auto& [name, text] : files) {
      fs::create_directories((folder_ / name).parent_path());
      gzFile file = gzopen((folder_ / name).c_str(), name.ends_with(".gz") ? "wb" : "wbT");
      gzwrite(file, text.data(), text.size());
      gzclose(file);
    }
  }

  PreparedCorpus Prepare(const Files& files, const std::string& prefix = "t") {
    Write(files);
    options_.sources.train = folder_ / prefix;
    return PrepareCorpus(options_, [this](const std::string& line) { told_ += line + "\n"; });
  }

  std::string Refused(const Files& files) {
    return Refusal([&] { Prepare(files); });
  }

  // The training pairs as "source|target".
  std::vector<std::string> Decoded() const {
    const Corpus corpus = OpenCorpus(options_.out);
    const Vocabulary vocabulary(corpus.spm_model, "");
    std::vector<std::string> pairs;
    for (int64_t i = 0; i < corpus.train->size(); ++i) {
      const Example example = At(*corpus.train, i);
      EXPECT_EQ(example.target.back(), corpus.info.eos_id());
      pairs.push_back(vocabulary.Decode(example.source) + "|" + vocabulary.Decode(example.target));
    }
    return pairs;
  }

  TempFolder folder_;
  PrepareOptions options_{.sources = {.langs = "de-en"}, .out = folder_ / "out", .overwrite = true};
  const Files clean_ = {{"t.de", kGerman}, {"t.en", kEnglish}};
  std::string told_;
};

TEST_F(PrepareTest, ATinyCorpusRoundTripsWithASmallerVocabulary) {
  EXPECT_LT(Prepare(clean_).info.vocab_size(), 8000);
  EXPECT_THAT(told_, HasSubstr("note: the text fills only"));
  EXPECT_THAT(Decoded(), ElementsAre("Ein Bär läuft.|A bear runs.",
                                     "Zwei Vögel singen laut.|Two birds sing loudly.",
                                     "Der Hund schläft.|The dog sleeps."));
  const Corpus corpus = OpenCorpus(options_.out);
  EXPECT_EQ(corpus.info.eos_id(), 2);
  EXPECT_EQ(corpus.info.unk_id(), 3);
  EXPECT_EQ(corpus.valid, nullptr);
}

TEST_F(PrepareTest, EveryFormOfATextGivesTheCleanFilesBytes) {
  Prepare(clean_);
  const Files expected = Contents(options_.out);
  const auto german = [](const std::string& text) {
    return Files{{"t.de", text}, {"t.en", kEnglish}};
  };
  const std::vector<Files> forms = {
      german(Replaced(kGerman, "\n", "\r\n")),
      german("\uFEFF" + kGerman),
      german(Replaced(kGerman, "ä", "a\u0308")),
      german(kGerman.substr(0, kGerman.size() - 1)),
      german(kGerman + "\n \r\n"),
      german(Replaced(kGerman, "Ein ", "Ein\r")),
      german(Replaced(kGerman, "Zwei ", " Zwei\u2028\t")),
      {{"t.de", "\nQuark\n" + kGerman}, {"t.en", "Jinx\n\n" + kEnglish}},
      {{"t.de.gz", kGerman}, {"t.en.gz", kEnglish}},
      {{"t.tsv", kTable + "\n"}},
      {{"t.tsv", "English\tGerman\n" + kReversedTable}},
      {{"t.tsv", "translation.eng\ttranslation.deu\n" + kReversedTable}},
      {{"t.tsv.gz", "\uFEFFde\ten\r\n" + Replaced(kTable, "\n", "\t\r\n")}},
      {{"t", "en\tde\n" + kReversedTable}},
      {{"t.tsv", "A title\t\n\t\n\"DE\"\t En\n" + Replaced(kTable, ".\nZ", ".\n \nZ")}},
      {{"t.tsv", "en\tde\tscore\n" + Replaced(kReversedTable, "\n", "\t0.9\n")}},
      {{"t.tsv", "de\ten\n" + Replaced(kTable, "\nZ", "\nde\ten\nZ")}},
      {{"t.tsv", "\"" + Replaced(Replaced(kTable, "\t", "\"\t\""), "\n", "\"\n\"") + "\"\t\"\""}},
      {{"t/supervised/de-en/opus.de-en-train.de", kGerman},
       {"t/supervised/de-en/opus.de-en-train.en", kEnglish}},
  };
  for (size_t i = 0; i < forms.size(); ++i) {
    const std::string place = "förm " + std::to_string(i) + "/";
    for (const auto& [name, text] : forms[i]) Write({{place + name, text}});
    options_.out = folder_ / (place + "out/");
    Prepare({}, place + "t");
    EXPECT_TRUE(Contents(options_.out) == expected) << "form " << i;
  }
  Prepare({{"en-de.tsv", kReversedTable}}, "{pair}");
  EXPECT_TRUE(Contents(options_.out) == expected);
  for (const std::string name : {"news.en-de.tsv", "news.eng-deu.tsv", "news.en.de.tsv"}) {
    Prepare({{name, kReversedTable}}, name);
    EXPECT_TRUE(Contents(options_.out) == expected) << name;
  }
}

TEST_F(PrepareTest, TheBytesDoNotDependOnTheCoreCount) {
  options_.sample_mib = 1;
  const Files text = {{"t.de", Babble(12000, 1, 'a')}, {"t.en", Babble(12000, 1, 'n')}};
  EXPECT_FALSE(Prepare(text).reports[0].alignment.SuspectLine());
  const Files expected = Contents(options_.out);
  cpu_set_t all;
  cpu_set_t one{};
  ASSERT_EQ(sched_getaffinity(0, sizeof(all), &all), 0);
  CPU_SET(sched_getcpu(), &one);
  ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
  Prepare({});
  sched_setaffinity(0, sizeof(all), &all);
  EXPECT_TRUE(Contents(options_.out) == expected);
}

TEST_F(PrepareTest, NoCharacterOfTheTrainingTextBecomesUnknown) {
  std::string many;
  for (int c = 0x4E00; c < 0x4F80; ++c) AppendCharacter(c, many);
  const std::string marks = "<unk> \u2585 </s> \U0001F600";
  const std::string late = std::string(4100, 'a') + "é";
  options_.max_pieces = 5000;
  for (const auto& [size, text] : std::vector<std::pair<int, std::string>>{
           {24, marks}, {24, late}, {8, "a"}, {300, many}, {8000, marks + many}}) {
    options_.vocab_size = size;
    EXPECT_LE(Prepare({{"t.de", text}, {"t.en", "b"}}).info.vocab_size(), size);
    EXPECT_THAT(Decoded(), ElementsAre(text + "|b"));
  }
  options_.vocab_size = 10;
  EXPECT_THAT(Refused(clean_), HasSubstr("give at least"));
}

TEST_F(PrepareTest, DropsAndCountsPairsWithAnEmptyOrOverlongSide) {
  options_.max_pieces = 30;
  const PreparedCorpus prepared =
      Prepare({{"t.de", "\n\n" + Replaced(std::string(31, 'x'), "x", "x ") + "\n" + kGerman + "\n"},
               {"t.en", "one\n\nthree\n" + kEnglish + "\n"}});
  EXPECT_THAT(FormatReport(prepared.reports[0]),
              HasSubstr("kept 3 pairs; dropped 2 empty and 1 too long"));
  EXPECT_THAT(FormatReport(prepared.reports[0]), HasSubstr("line 6, de: Der Hund schläft."));
  EXPECT_EQ(Decoded()[0], "Ein Bär läuft.|A bear runs.");
}

TEST_F(PrepareTest, WarnsFromWhereALostLineMisalignsTheSides) {
  const std::string source = Babble(400, 1, 'a') + Babble(700, 2, 'a');
  const std::string target = Babble(400, 1, 'n') + "no\n" + Babble(699, 2, 'n');
  EXPECT_THAT(FormatWarnings(Prepare({{"t.de", source}, {"t.en", target}}).reports[0]),
              AllOf(HasSubstr("misaligned"), HasSubstr("line 401")));
}

TEST_F(PrepareTest, NoBreakSpacesStayTextWithANote) {
  EXPECT_THAT(FormatWarnings(Prepare({{"t.tsv", "ja\tyes\u00A0!\n"}}).reports[0]),
              HasSubstr("a no-break space"));
  EXPECT_THAT(Decoded(), ElementsAre("ja|yes\u00A0!"));
}

TEST_F(PrepareTest, QuotesAreRemovedOnlyWhereAProgramHasAddedThem) {
  for (const auto& [table, first] :
       Files{{"\"de\"\t\"en\"\r\n\"ja\"\t\"a \"\"yes\"\"\"\r\n", "ja|a \"yes\""},
             {"de\ten\neins\t\"\"\"one,\"\" she said\"\n", "eins|\"one,\" she said"},
             {"\"ja, gut\"\tyes\nnein\tno\n", "ja, gut|yes"},
             {"\"ja, gut\"\tyes\nnein, nie\tno\n", "\"ja, gut\"|yes"},
             {"\"ja\"\t\"yes\"\nnein\tno\n", "\"ja\"|\"yes\""},
             {"\"ja\"\t\"yes\"\n\"nein\"\t\"no\" he said\n", "\"ja\"|\"yes\""}}) {
    Prepare({{"t.tsv", table}});
    EXPECT_EQ(Decoded()[0], first) << table;
  }
}

TEST_F(PrepareTest, ATableThatCouldBeMisreadIsRefused) {
  const auto rows = [](const std::string& before) {
    return before + Replaced(Babble(20, 1, 'a'), "\n", "\n" + before) + "last\n";
  };
  EXPECT_THAT(Refused({{"t.tsv", rows("de\ten\tja\t")}}), HasSubstr("cut -f3,4"));
  EXPECT_THAT(Refused({{"t.tsv", rows("news\t")}}), HasSubstr("\"news\" fills much of column 1"));
  for (const std::string header : {"French\tGerman\n", "target\tsource\n", "raw_en\traw_de\n"}) {
    EXPECT_THAT(Refused({{"t.tsv", header + kReversedTable}}), HasSubstr("may be a header"));
  }
  EXPECT_THAT(Refusal([&] {
                Prepare({{"en-de/t.tsv", kTable}}, "en-de/t");
              }),
              HasSubstr("its folder's name"));
  EXPECT_THAT(Refusal([&] {
                Prepare({{"news.fr-en.tsv", kTable}}, "news.fr-en");
              }),
              HasSubstr("its name says fr-en"));
  EXPECT_THAT(Refused({{"t.tsv", "1\ta\n2\tb\n3\tc\n5\td\n8\te\n"}}),
              HasSubstr("column 1 numbers the rows"));
  options_.sources.langs = "en";
  for (const std::string json :
       {R"({"text": "yes"})", R"([{ "text" : "yes" }])", "[\n\"yes\"\n]"}) {
    EXPECT_THAT(Refusal([&] { Prepare({{"a.txt", json}}, "a.txt"); }), HasSubstr("JSON"));
  }
}

TEST_F(PrepareTest, ATableWithAHeaderServesSeveralPairs) {
  options_.sources.langs = "en-de,en-fr";
  EXPECT_THAT(Refused({{"t.tsv", "yes\tja\n"}}), HasSubstr("cannot hold both"));
  Prepare({{"t.tsv", "en\tde\tfr\nyes\tja\toui\n"}});
  EXPECT_THAT(Decoded(), ElementsAre("yes|ja", "yes|oui"));
}

TEST_F(PrepareTest, BadTextIsRefusedByNameAndHarmsNothing) {
  Prepare(clean_);
  const Files before = Contents(options_.out);
  EXPECT_THAT(Refused({{"t.de", kGerman + "Mehr.\n"}}),
              AllOf(HasSubstr("t.de has 4 lines"), HasSubstr("t.en has 3")));
  EXPECT_THAT(Refused({{"t.de", "a\nb\n\n\n"}}), HasSubstr("t.de has 2 lines"));
  EXPECT_THAT(Refused({{"t.de", std::string("4\4\n\0"
                                            "4\4\n\0",
                                            8)}}),
              HasSubstr("t.de:2: the bytes at this line are not"));
  EXPECT_THAT(Refused({{"t.de", std::string("\4"
                                            "4\0\n",
                                            4)}}),
              HasSubstr("t.de:1: the bytes at this line are not"));
  EXPECT_THAT(Refused({{"t.de", "a\nB\xE4r\nc\n"}}),
              AllOf(HasSubstr("t.de:2:"), HasSubstr("iconv")));
  EXPECT_THAT(Refused({{"t.de", std::string("a\0\n\0b\0\n\0c\0", 10)}}), HasSubstr("not UTF-8"));
  EXPECT_THAT(Refused({{"t.de", "a\n" + std::string(kMaxLineBytes + 1, 'b')}}),
              HasSubstr("t.de:2: the line is over the limit"));
  EXPECT_THAT(Refused({{"t.de", "\n\n\n"}}), AllOf(HasSubstr("no usable pair"), HasSubstr("t.en")));
  EXPECT_THAT(Refused({{"t.de", ""}}), HasSubstr("t.de has 0 lines"));
  EXPECT_THAT(Refused({{"t.de", Replaced(kGerman, "\n", "\r")}}), HasSubstr("CR alone"));
  fs::remove(folder_ / "t.de");
  EXPECT_THAT(Refused({}), HasSubstr("t.de, plain or with .gz"));
  EXPECT_THAT(Refused({{"t.tsv", "a\tb\nc\td\te\n"}}), HasSubstr("t.tsv:2: the line has 3 col"));
  EXPECT_THAT(Refused({{"t.tsv", "a,b\n"}}), HasSubstr("t.tsv:1: the line has 1 col"));
  EXPECT_THAT(Refused({{"t.tsv", "id\tde\ten\tscore\nja\tyes\t1\n"}}),
              HasSubstr("t.tsv:2: the line has 3 col"));
  Write({{"t.de.gz", kGerman}});
  fs::resize_file(folder_ / "t.de.gz", fs::file_size(folder_ / "t.de.gz") - 9);
  EXPECT_THAT(Refused({}), HasSubstr("t.de.gz is a damaged"));
  for (const char* langs : {"de-de", "de,en", "de-en,de-en", "de-../en", "de-en-fr"}) {
    options_.sources.langs = langs;
    EXPECT_THAT(Refused(clean_), HasSubstr("--langs"));
  }
  EXPECT_TRUE(Contents(options_.out) == before);
}

TEST_F(PrepareTest, ReplacesOnlyAnEarlierCorpusInItsFolder) {
  EXPECT_THAT(Refused({{"t.de", "a\nb\n"}, {"t.en", "c\n"}}), HasSubstr("lines"));
  EXPECT_EQ(Contents(folder_.path()).size(), 2U);
  EXPECT_THAT(Refused({{"out/spm.model", "mine"}, {"out/notes", "mine"}}), HasSubstr("be lost"));
  fs::remove(folder_ / "out/spm.model");
  Prepare(clean_);
  Prepare({{"t.de", "ja"}, {"t.en", "yes"}, {"out/.deeppipe-draft/left by a crash", ""}});
  EXPECT_THAT(Decoded(), ElementsAre("ja|yes"));
  EXPECT_EQ(Contents(options_.out).size(), 4U);
  EXPECT_EQ(Contents(options_.out)["notes"], "mine");
  const CorpusDraft other({.out = options_.out});
  EXPECT_THAT(Refused({}), HasSubstr("another job"));
}

TEST_F(PrepareTest, SeveralTargetsGetTagsAndAPairMayLackValidation) {
  options_.sources = {
      .langs = "de-en,fr-en", .valid = folder_ / "{pair}/dev", .both_directions = true};
  const PreparedCorpus prepared = Prepare({{"de-en/t.de", "ja"},
                                           {"de-en/t.en", "yes"},
                                           {"de-en/dev.de", "nein"},
                                           {"de-en/dev.en", "no"},
                                           {"en-fr/t.fr", "oui"},
                                           {"en-fr/t.en", "yes"}},
                                          "{pair}/t");
  EXPECT_THAT(told_, HasSubstr("fr-en has no validation set"));
  EXPECT_THAT(Decoded(), ElementsAre("ja|yes", "yes|ja", "oui|yes", "yes|oui"));
  const Corpus corpus = OpenCorpus(options_.out);
  EXPECT_EQ(corpus.valid->size(), 2);
  std::vector<int32_t> tags;
  for (int i = 0; i < 4; ++i) tags.push_back(At(*corpus.train, i).source[0]);
  EXPECT_THAT(tags, ElementsAre(4, 5, 4, 6));
  EXPECT_EQ(TargetTag(prepared.info, "fr"), 6);
  EXPECT_THAT(Refusal([&] { TargetTag(prepared.info, ""); }), HasSubstr("en, de, fr"));
  EXPECT_THAT(Refusal([&] { TargetTag(prepared.info, "cs"); }), HasSubstr("en, de, fr"));
}

TEST_F(PrepareTest, Opus100sFolderGivesTheValidationSetsThatItHas) {
  options_.sources = {.langs = "de-en,fr-en", .valid = folder_ / "t"};
  Files files;
  for (const char* stem :
       {"de-en/opus.de-en-train", "de-en/opus.de-en-dev", "en-fr/opus.en-fr-train"}) {
    files[fmt::format("t/supervised/{}.{}", stem, stem[0] == 'd' ? "de" : "fr")] = kGerman;
    files[fmt::format("t/supervised/{}.en", stem)] = kEnglish;
  }
  Prepare(files);
  EXPECT_EQ(OpenCorpus(options_.out).train->size(), 6);
  EXPECT_EQ(OpenCorpus(options_.out).valid->size(), 3);
  options_.sources.langs = "cs-en";
  EXPECT_THAT(Refused({}), HasSubstr("supervised/cs-en/opus.cs-en-train.en"));
}

TEST_F(PrepareTest, OneLanguageGivesEmptySources) {
  options_.sources.langs = "en";
  EXPECT_FALSE(Prepare(clean_).info.parallel());
  EXPECT_EQ(Decoded()[2], "|The dog sleeps.");
  EXPECT_TRUE(At(*OpenCorpus(options_.out).train, 0).source.empty());
  Prepare({{"plain.txt", "no\n"}}, "plain.txt");
  EXPECT_THAT(Decoded(), ElementsAre("|no"));
}

TEST_F(PrepareTest, AUsersModelWorksWhateverItsSpecialIds) {
  Write({{"all", kGerman + kEnglish}});
  options_.spm = folder_ / "own.model";
  options_.sources.both_directions = true;
  for (const int eos : {7, -1}) {
    ASSERT_TRUE(sentencepiece::SentencePieceTrainer::Train(
                    fmt::format("--input={0}/all --model_prefix={0}/own --vocab_size=40 --unk_id=1 "
                                "--unk_piece=?? --bos_id=-1 --eos_id={1} --model_type=bpe "
                                "--minloglevel=2",
                                folder_.path().string(), eos))
                    .ok());
    const proto::CorpusInfo info = Prepare(clean_).info;
    EXPECT_EQ(info.unk_id(), 1);
    EXPECT_EQ(info.eos_id(), eos < 0 ? 40 : eos);
    EXPECT_EQ(info.vocab_size(), eos < 0 ? 43 : 42);
    EXPECT_THAT(Decoded(), Contains("A bear runs.|Ein Bär läuft."));
  }
  options_.spm = folder_ / "all";
  EXPECT_THAT(Refused({}), HasSubstr("not a SentencePiece model"));
}

TEST_F(PrepareTest, ScoringCleansAsPrepareDoesAndDropsNoLine) {
  Prepare(clean_);
  const Corpus corpus = OpenCorpus(options_.out);
  Write({{"s", "\uFEFFEin Ba\u0308r läuft.\r\n\r\nx"}, {"t", "A bear runs.\nx\n\n\n"}});
  const auto examples = ReadScoringInput({.source = folder_ / "s", .target = folder_ / "t"},
                                         corpus.info, corpus.spm_model);
  ASSERT_EQ(examples->size(), 3);
  EXPECT_EQ(At(*examples, 0).source, At(*corpus.train, 0).source);
  EXPECT_THAT(At(*examples, 1).source, ElementsAre(2));
  EXPECT_THAT(At(*examples, 2).target, ElementsAre(2));
}

TEST_F(PrepareTest, DecodedBytesNeverBreakALineOrItsEncoding) {
  Prepare(clean_);
  const Vocabulary vocabulary(OpenCorpus(options_.out).spm_model, "");
  const int byte = 4;  // The id of byte 0.
  const std::vector ids = {byte + 'a', byte + '\n', byte + 0xC3, byte + 'b', 2, 1 << 30};
  EXPECT_EQ(vocabulary.Decode(ids), "a \uFFFDb");
}

TEST_F(PrepareTest, DamageToAnyByteOfAFileIsFoundOnOpening) {
  Prepare(clean_);
  const std::string name = ReadCorpusManifest(options_.out).train(0).file();
  const std::string whole = Contents(options_.out)[name];
  const auto open_with = [&](const std::string& bytes) {
    std::ofstream(options_.out / name) << bytes;
    return Refusal([&] { OpenCorpus(options_.out); });
  };
  for (size_t i = 0; i < whole.size(); ++i) {
    std::string flipped = whole;
    flipped[i] ^= 1;
    EXPECT_THAT(open_with(flipped), HasSubstr(name)) << i;
    EXPECT_THAT(open_with(whole.substr(0, i)), HasSubstr(name)) << i;
  }
  EXPECT_THAT(open_with(Replaced(whole, "SHARD\n\1", "SHARD\n\2")), HasSubstr("newer"));
}

TEST_F(PrepareTest, AFileThatIsCutShortWhileItIsOpenIsNamed) {
  Prepare(clean_);
  const Corpus corpus = OpenCorpus(options_.out);
  const std::string name = ReadCorpusManifest(options_.out).train(0).file();
  for (const int bytes : {30, 0}) {
    fs::resize_file(options_.out / name, bytes);
    EXPECT_THAT(Refusal([&] { At(*corpus.train, 2); }), HasSubstr(name));
  }
}

TEST_F(PrepareTest, AChangedOrNewerManifestOrModelIsRefused) {
  Prepare(clean_);
  const std::string manifest = Contents(options_.out)["corpus.txtpb"];
  const auto open_with = [&](const Files& files) {
    Write(files);
    return Refusal([&] { OpenCorpus(options_.out); });
  };
  EXPECT_THAT(open_with({{"out/spm.model", "other"}}), HasSubstr("spm.model is damaged"));
  EXPECT_THAT(open_with({{"out/corpus.txtpb", Replaced(manifest, "eos_id: 2", "eos_id: 1")}}),
              HasSubstr("corpus.txtpb is damaged"));
  EXPECT_THAT(open_with({{"out/corpus.txtpb", "format_version: 4\nnovelty: 1\n"}}),
              AllOf(HasSubstr("newer"), Not(HasSubstr("novelty"))));
  EXPECT_THAT(Refusal([&] { OpenCorpus(folder_ / "nowhere"); }), HasSubstr("deeppipe prepare"));
}

TEST_F(PrepareTest, ACorpusOfFormatOneOpens) {
  options_.out = fs::path(DATA_TEST_FOLDER) / "corpus_v1";
  EXPECT_THAT(Decoded(), ElementsAre("ja bitte|yes please", "nein danke|no thanks"));
}

TEST(CorpusFile, HoldsWideIdsAcrossFilesAndRefusesThoseOutsideTheVocabulary) {
  const TempFolder folder;
  CorpusFileWriter writer({.folder = folder.path(), .vocab_size = 70000, .file_tokens = 4});
  for (const int id : {5, 69999, 70000}) writer.Add({.source = {id}, .target = {1, 2}});
  const auto files = std::move(writer).Finish();
  ASSERT_EQ(files.size(), 2U);
  EXPECT_THAT(At(MappedCorpusFile(folder.path(), files[0], 70000), 1).source, ElementsAre(69999));
  EXPECT_THAT(Refusal([&] { At(MappedCorpusFile(folder.path(), files[1], 70000), 0); }),
              HasSubstr("not in the vocabulary"));
}

}  // namespace
}  // namespace deeppipe
