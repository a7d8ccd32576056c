/* sluice tokenize: prints the token ids of standard input. */
#include "cli/input.h"
#include "sluice_discovery.h"

#include <inttypes.h>
#include <stdlib.h>
#include <utf8proc.h>

/* UTF-8 is taken exactly, with its line ends and any byte order mark, since those have tokens too. */
static bool read_text(const char *encoding, struct string *text, sl_error *error)
{
    if (!input_read_bytes(NULL, 0, text, error))
        return false;
    bool is_utf8 = !encoding &&
                   utf8proc_decompose((const uint8_t *)text->items, (ptrdiff_t)text->count, NULL, 0, 0) >= 0;
    return is_utf8 || input_decode(NULL, encoding, text, error);
}

static bool tokenize(const struct arguments *arguments, struct console *console, sl_error *error)
{
    unsigned options =
        (arguments->bos ? SL_TOKENIZE_BOS : 0) | (arguments->control ? SL_TOKENIZE_CONTROL : 0);
    struct string text = {0};
    sl_token *tokens = NULL;
    size_t count = 0;
    sl_model *model = sl_model_peek(arguments->model, &console->observer, error);
    console_clear_bar(console);
    bool ok = model && read_text(arguments->encoding, &text, error) &&
              sl_tokenize(model, text.items, text.count, options, &tokens, &count, error);
    if (ok) {
        for (size_t i = 0; i < count; i++)
            printf("%s%" PRId32, i ? " " : "", tokens[i]);
        putchar('\n');
        ok = console_flush(error);
    }
    sl_free(tokens);
    free(text.items);
    sl_model_close(model);
    return ok;
}

static const struct flag flags[] = {
    {"--bos", NULL, FLAG_SWITCH, ARGUMENT(bos),
     .help = "Start with the beginning-of-text token, if the model has one."},
    {"--control", NULL, FLAG_SWITCH, ARGUMENT(control),
     .help = "Let the text spell control tokens, such as <|im_end|>."},
    {0},
};

const struct command tokenize_command = {
    .name = "tokenize",
    .operand = "MODEL",
    .summary = "Turn text into token ids",
    .description = "Reads standard input as plain text, byte for byte if it is UTF-8, and prints its token "
                   "ids, separated by spaces. A GGUF file that holds only a vocabulary will do.",
    .groups = FLAG_GROUPS(FLAG_GROUP("Tokens", flags), &input_flags, &common_flags),
    .examples = {{"sluice tokenize model.gguf < report.txt | wc -w", "Count the tokens of a file."}},
    .run = tokenize,
};
