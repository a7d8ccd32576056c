/* Small random models, running on a mock source, for tests that compare a model with itself. */
#pragma once

#include "mock_source.h"
#include "model/forward.h"

enum tiny_kind { TINY_EXPERTS, TINY_WINDOWED, TINY_RECURRENT, TINY_DENSE, TINY_KINDS };
enum { TINY_VOCABULARY = 50 };

struct tiny_recipe {
    enum tiny_kind kind;
    bool large;  /* too large for the smallest store, so that it can stream */
    float noise; /* changes each weight by this fraction, for a draft model that is often right */
};

/* A checkpoint with a chat template, and a token for each character from 'A' on. */
void tiny_write(const char *folder, struct tiny_recipe recipe);

/* An untrained head that suits every tiny model: EAGLE-3 if `stepwise`, and otherwise DFlash. */
void tiny_write_head(const char *folder, bool stepwise);

struct tiny_model {
    struct catalog *catalog;
    struct model_layout *layout;
    struct string file;
    struct mock_source mock;
    struct ledger ledger;
    struct device *device;
    struct model *model;
};

/* Writes the checkpoint into `folder`. */
struct tiny_model *tiny_open(const char *folder, enum tiny_kind kind);

/* Fails the test unless the ledger comes back to zero. */
void tiny_close(struct tiny_model *tiny);
