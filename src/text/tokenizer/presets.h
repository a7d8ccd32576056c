/* The pre-tokenizers that GGUF files refer to by name. A file holds no regexes, only a name in
 * tokenizer.ggml.pre. */
#pragma once

enum { PRESET_PATTERN_LIMIT = 6 };

enum {
    PRESET_NFC = 1,
    PRESET_IGNORE_MERGES = 2,
    PRESET_BOS = 4, /* text starts with BOS, unless the file says otherwise */
};

struct pre_preset {
    const char *names; /* separated by spaces */
    unsigned options;
    const char *patterns[PRESET_PATTERN_LIMIT]; /* applied in order, each to the words of the one before */
};

/* Returns NULL for an unknown name. */
const struct pre_preset *preset_find(const char *name);

/* Published patterns, and parts of them, that other files need too. */
#define PATTERN_GPT2 "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"
#define PATTERN_CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define PATTERN_WORD_LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define PATTERN_SYMBOLS " ?[^\\s\\p{L}\\p{N}]+"
#define PATTERN_TRAILING_SPACE "\\s+$"
#define PATTERN_THOUSANDS "\\d{1,3}(?=(?:\\d{3})*\\b)"
#define PATTERN_PHRASE "(?:\\p{L}\\p{M}*(?: \\p{L}\\p{M}*)*)+"

#define PATTERN_JAIS2(guard)                                                                                 \
    PATTERN_CONTRACTION "|" PATTERN_WORD_LEAD "\\p{L}+|\\p{N}{1,3}|" PATTERN_SYMBOLS "[\\r\\n]*|" guard      \
                        "\\s*[\\r\\n]+|\\s{512}(?!\\S)|\\s{256}(?!\\S)|\\s{128}(?!\\S)|\\s{64}(?!\\S)|"      \
                        "\\s{32}(?!\\S)|\\s{16}(?!\\S)|\\s{8}(?!\\S)|\\s{4}(?!\\S)|\\s{1,2}(?!\\S)|\\s{1}"

#define PATTERN_EXAONE_MOE(phrase)                                                                           \
    PATTERN_CONTRACTION "|" PATTERN_WORD_LEAD phrase "|\\p{N}|" PATTERN_SYMBOLS                              \
                        "[\\r\\n/]?|\\s*[\\r\\n]|\\s+(?!\\S)|\\s+"
