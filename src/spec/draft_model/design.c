#include "spec/draft_model/draft_model.h"

#include <stdlib.h>
#include <string.h>

#define REMEDY "choose a smaller model of the same family"

/* Relatives differ in their control tokens and in padding, which a reply seldom holds. */
enum { SPARE_TOKENS = 1024 };

static bool is_text(const struct tokenizer *tokenizer, sl_token token)
{
    size_t length;
    const char *piece = tokenizer_piece(tokenizer, token, &length);
    return length && !tokenizer_is_hidden(tokenizer, token) && !(length > 4 && memcmp(piece, "[PAD", 4) == 0);
}

static bool check_tokenizer(const struct tokenizer *own, const struct tokenizer *target, sl_error *error)
{
    size_t unmatched = 0, size = MAX(tokenizer_size(own), tokenizer_size(target));
    for (sl_token token = 0; (size_t)token < size; token++) {
        size_t own_length, length;
        const char *own_piece = tokenizer_piece(own, token, &own_length);
        const char *piece = tokenizer_piece(target, token, &length);
        if (!is_text(own, token) || !is_text(target, token))
            unmatched += is_text(own, token) || is_text(target, token);
        else if (own_length != length || memcmp(own_piece, piece, length) != 0)
            return FAIL(error, SL_ERROR_ARGUMENT,
                        "the drafter has another tokenizer: its token %d is not the model's; " REMEDY, token);
    }
    return unmatched <= SPARE_TOKENS ||
           FAIL(error, SL_ERROR_ARGUMENT,
                "the drafter has another tokenizer: it has %zu tokens and the model's has %zu; " REMEDY,
                tokenizer_size(own), tokenizer_size(target));
}

struct draft_model_design *draft_model_design(const struct catalog *catalog, const struct tokenizer *own,
                                              const struct tokenizer *target, sl_error *error)
{
    struct draft_model_design *design =
        check_tokenizer(own, target, error) ? allocate(1, sizeof *design, error) : NULL;
    if (design && quantized_view_init(&design->quantized, catalog, DTYPE_Q8_0, error))
        design->layout = layout_create(&design->quantized.catalog, error);
    if (!design || !design->layout) {
        draft_model_design_free(design);
        return NULL;
    }
    resident_adopt(design->layout, &design->quantized);
    return design;
}

void draft_model_design_free(struct draft_model_design *design)
{
    if (!design)
        return;
    layout_free(design->layout);
    quantized_view_free(&design->quantized);
    free(design);
}
