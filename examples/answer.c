/* Answers a prompt within a memory budget, and prints the text as it comes.
 *
 *     cc answer.c $(pkg-config --cflags --libs sluice) -o answer
 *     ./answer HuggingFaceTB/SmolLM2-135M-Instruct 200M "What is the capital of France?" */
#include <sluice.h>

#include <stdio.h>
#include <string.h>

static bool print_text(void *stream, const char *text, size_t length)
{
    return fwrite(text, 1, length, stream) == length && fflush(stream) == 0;
}

static bool answer(sl_engine *engine, const char *prompt, sl_error *error)
{
    sl_request request = SL_REQUEST_INIT;
    request.prompt = prompt;
    request.prompt_length = strlen(prompt);
    request.max_tokens = 200;
    request.temperature = 0;
    request.on_text = print_text;
    request.context = stdout;

    const sl_result *result = sl_generate(engine, &request, error);
    if (!result)
        return false;
    print_text(stdout, "\n", 1);
    fprintf(stderr, "%zu tokens in %.1f s\n", result->count,
            result->prefill_seconds + result->decode_seconds);
    return true;
}

int main(int count, char **arguments)
{
    sl_engine_options options = SL_ENGINE_OPTIONS_INIT;
    if (count != 4 || !sl_parse_size(arguments[2], &options.budget)) {
        fputs("usage: answer MODEL BUDGET PROMPT\n", stderr);
        return 2;
    }

    sl_error error;
    sl_model *model = sl_model_open(arguments[1], NULL, &error);
    sl_engine *engine = model ? sl_engine_open(model, &options, &error) : NULL;
    bool ok = engine && answer(engine, arguments[3], &error);
    if (!ok)
        fprintf(stderr, "answer: %s\n", error.message);
    sl_engine_close(engine);
    sl_model_close(model);
    return ok ? 0 : 1;
}
