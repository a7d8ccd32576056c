/* What a chat template can and cannot render. Templates do not say, so it is learned by rendering samples. */
#pragma once

#include "chat/template/markup.h"
#include "chat/template/source.h"

/* Where the words that come with an assistant's calls must go. */
enum preamble {
    PREAMBLE_WITH_CALLS,
    PREAMBLE_APART,        /* in a message before them, or the template would put them after the results */
    PREAMBLE_AS_REASONING, /* it refuses to have both */
};

struct template_caps {
    sl_token terminator; /* the control token that closes an assistant's turn, or NO_TOKEN */
    bool ignores_system;
    bool keeps_late_system; /* in its place */
    bool needs_user;      /* it refuses a conversation with no question, or drops its instructions or tools */
    bool needs_tool_list; /* it fails on none */
    bool shows_tools, shows_calls, shows_results;
    bool shows_stray_results; /* that answer no call */
    bool one_call;            /* in a message */
    enum preamble preamble;
    unsigned efforts; /* a bit for each enum effort that it knows */
    const struct tool_format *format;
    struct markup markup, shown_markup;
};

bool template_caps_probe(const struct chat_source *source, const struct tokenizer *tokenizer,
                         struct template_caps *caps, sl_error *error);
