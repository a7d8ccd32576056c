/* The input is text to encode and, after a form feed, a model's files in either format. */
#include "fuzz.h"

#include "api/model.h"
#include "format/catalog.h"
#include "format/gguf.h"
#include "text/tokenizer.h"

#include <stdlib.h>
#include <string.h>

static void encode(const struct tokenizer *tokenizer, struct text_span text, size_t literal_start)
{
    struct text_range literal = {literal_start, span_length(text)};
    struct marked_text marked = {.bytes = text.start,
                                 .length = span_length(text),
                                 .literal = &literal,
                                 .literal_count = literal.start < literal.end ? 1 : 0};
    struct tokens tokens = {0};
    struct string decoded = {0};
    sl_error error = {0};
    explained(tokenizer_encode(tokenizer, marked, &tokens, &error), &error);
    for (size_t i = 0, length = 0; i < tokens.count; i++) {
        REQUIRE((size_t)tokens.items[i] < tokenizer_vocab_size(tokenizer));
        const char *piece = tokenizer_piece(tokenizer, tokens.items[i], &length);
        REQUIRE(string_append(&decoded, piece, length, &error));
    }
    free(decoded.items);
    free(tokens.items);
}

static void save(const struct tokenizer *tokenizer)
{
    sl_error error = {0};
    struct gguf_writer writer;
    gguf_start(&writer, &error);
    explained(tokenizer_save(tokenizer, (uint32_t)tokenizer_vocab_size(tokenizer), NULL, &writer, &error),
              &error);
    free(writer.header.items);
}

bool fuzz_tokenizer(struct text_span input)
{
    struct text_span text = take_until(&input, '\f');
    sl_error error = {0};
    sl_model *model = sl_model_open(unpack(input), NULL, &error);
    if (!explained(model, &error))
        return false;
    const struct tokenizer *tokenizer = model->tokenizer;
    REQUIRE(tokenizer_bos(tokenizer) < (sl_token)tokenizer_vocab_size(tokenizer) &&
            tokenizer_bos(tokenizer) >= NO_TOKEN);
    REQUIRE(tokenizer_bytes(tokenizer) <= tokenizer_load_bytes(tokenizer));
    encode(tokenizer, text, SIZE_MAX);
    encode(tokenizer, text, span_length(text) / 2);
    if (model->catalog->format == FORMAT_SAFETENSORS && tokenizer_vocab_size(tokenizer) < 1000)
        save(tokenizer);
    sl_model_close(model);
    return true;
}
