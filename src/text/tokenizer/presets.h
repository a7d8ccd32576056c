/* A GGUF file does not hold its pre-tokenizer; it names one in tokenizer.ggml.pre. This is the table of them.
 */
#pragma once

enum { PRESET_PATTERN_LIMIT = 6 };

enum {
    PRESET_NFC = 1,
    PRESET_IGNORE_MERGES = 2,
    PRESET_BOS = 4, /* unless the file says otherwise */
};

struct preset {
    const char *names; /* separated by spaces */
    unsigned options;
    const char *patterns[PRESET_PATTERN_LIMIT]; /* each splits the words that the one before left */
};

/* NULL for a name that is not known. */
const struct preset *preset_find(const char *name);
