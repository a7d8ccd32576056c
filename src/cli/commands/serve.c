#include "cli/commands/serve.h"

#include "cli/term/console.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { WAKE_MICROSECONDS = 100 * 1000 };

static atomic_int signals;

static void on_signal(int number)
{
    (void)number;
    signals++;
}

static bool on_progress(void *context, const sl_progress *progress)
{
    const struct console *console = context;
    return console->observer.progress(context, progress) && !signals;
}

bool serve_check(const struct arguments *arguments, sl_error *error)
{
    const sl_server_options *server = &arguments->server;
    if (arguments->no_model && (arguments->model || arguments->drafter))
        return FAIL_USAGE(error, "--no-model is given with a model; keep one");
    /* An unset shell variable gives this, and its user means the server to have a key. */
    if (getenv("SLUICE_API_KEY") && !arguments_api_key(arguments) && !server->allow_no_key)
        return FAIL_USAGE(error,
                          "SLUICE_API_KEY is empty; set it to the key, or unset it to serve without one");
    if (server->cache_dir && (server->no_disk_cache || server->no_prefix_cache))
        return FAIL_USAGE(error, "--cache-dir is given for a cache that is switched off; keep one");
    return !arguments->model || speculation_check(arguments, error);
}

static bool check(const struct arguments *arguments, sl_error *error)
{
    if (!arguments->model && !arguments->no_model)
        return FAIL_USAGE(error, "serve needs a model; name one, or start with --no-model");
    return serve_check(arguments, error);
}

/* The first signal lets the requests finish, and a second does not. */
static void wait_for_signals(sl_server *server)
{
    while (!signals)
        usleep(WAKE_MICROSECONDS);
    while (signals < 2 && !sl_server_drain(server, WAKE_MICROSECONDS / 1e6)) {
    }
}

static void tell_of_cache(const sl_server_options *options)
{
    if (options->cache_dir)
        fprintf(stderr, "sluice: cached conversations are kept in %s, and outlive the server\n",
                options->cache_dir);
    else if (!options->no_prefix_cache)
        fprintf(stderr, "sluice: cached conversations are kept in %s, and vanish with the server\n",
                options->no_disk_cache ? "memory" : "memory and a temporary file");
}

bool serve_run(const struct arguments *arguments, struct console *console, const struct serve_hook *hook,
               sl_error *error)
{
    sl_server_options options = arguments->server;
    options.api_key = arguments_api_key(arguments);
    sl_observer observer = console->observer;
    observer.progress = on_progress;
    sl_engine_options engine = arguments->engine;
    engine.observer = &observer;
    sigaction(SIGTERM, &(struct sigaction){.sa_handler = on_signal}, NULL);
    sigaction(SIGINT, &(struct sigaction){.sa_handler = on_signal}, NULL);

    sl_server *server = sl_server_start(&options, &engine, error);
    bool ok =
        server && (!arguments->model || sl_server_load(server, arguments->model, arguments->drafter, error));
    if (ok) {
        /* Not through the console, which is now the server's threads'. */
        tell_of_cache(&options);
        fprintf(stderr, "sluice: listening on %s\n", sl_server_url(server));
        if (hook)
            hook->ready(hook->context, sl_server_url(server));
        wait_for_signals(server);
    }
    sl_server_close(server);
    return ok;
}

static bool serve(const struct arguments *arguments, struct console *console, sl_error *error)
{
    return serve_run(arguments, console, NULL, error);
}

static const struct flag network[] = {
    {"--host", "ADDRESS", FLAG_PATH, ARGUMENT(server.host),
     .help = "Where to listen. Default: 127.0.0.1, for this machine alone."},
    {"--port", "N", FLAG_INTEGER, ARGUMENT(server.port), .max = 65535,
     .help = "0 takes any that is free. Default: 8080."},
    {"--api-key", "KEY", FLAG_PATH, ARGUMENT(server.api_key),
     .help = "Guards all but /health and the page's files, and allows loading by path and downloading. "
             "Default: SLUICE_API_KEY, or none."},
    {"--allow-no-key", NULL, FLAG_SWITCH, ARGUMENT(server.allow_no_key),
     .help = "Listen beyond this machine even without a key."},
    {"--allow-host", "NAME", FLAG_LIST, ARGUMENT(allowed_hosts),
     .help = "Answer to this name without a key. May be repeated."},
    {"--allow-origin", "URL", FLAG_LIST, ARGUMENT(allowed_origins),
     .help = "Let web pages from there use the server. May be repeated."},
    {"--heartbeat", "SECONDS", FLAG_REAL, ARGUMENT(server.heartbeat_seconds), .max = 3600,
     .help = "The longest that a stream stays silent. Default: 10."},
    {"--idle-timeout", "N", FLAG_INTEGER, ARGUMENT(server.idle_seconds), .min = 1, .max = 86400,
     .help = "Seconds after which a silent connection is closed. Default: 120."},
    {0},
};

static const struct flag requests[] = {
    {"--no-model", NULL, FLAG_SWITCH, ARGUMENT(no_model), .help = "Start empty, and wait for /admin/load."},
    {"--model-name", "NAME", FLAG_PATH, ARGUMENT(server.model_name),
     .help = "The name that clients see. Default: the file's."},
    {"--max-batch", "N", FLAG_INTEGER, ARGUMENT(server.max_batch), .min = 1, .max = MAX_BATCH,
     .help = "Most requests that share a pass. Default: 4."},
    {"--max-queue", "N", FLAG_INTEGER, ARGUMENT(server.max_queue), .max = 4096,
     .help = "Most that wait beyond those. Default: 32."},
    {"--no-thinking", NULL, FLAG_SWITCH, ARGUMENT(server.no_thinking),
     .help = "Switch reasoning off, unless a request asks for it."},
    {"--reasoning-effort", "E", FLAG_CHOICE, ARGUMENT(server.reasoning_effort), .choices = reasoning_efforts,
     .help = "For requests that name none. Default: the template's."},
    {0},
};

static const struct flag caches[] = {
    {"--cache-dir", "DIR", FLAG_PATH, ARGUMENT(server.cache_dir),
     .help = "Keep cached conversations in this folder, where they outlive the server. Default: a file with "
             "no name, which vanishes with it."},
    {"--cache-size", "SIZE", FLAG_SIZE, ARGUMENT(server.cache_size),
     .help = "The most disk space that they take, for all servers that share a --cache-dir. Default: 10G."},
    {"--no-disk-cache", NULL, FLAG_SWITCH, ARGUMENT(server.no_disk_cache),
     .help = "Keep cached conversations in memory only."},
    {"--no-prefix-cache", NULL, FLAG_SWITCH, ARGUMENT(server.no_prefix_cache),
     .help = "Compute every prompt whole."},
    {"--keep-free", "SIZE", FLAG_SIZE, ARGUMENT(server.keep_free),
     .help = "Give cache memory back while the machine or the cgroup has less than this. Default: a tenth of "
             "it, up to 512M."},
    {0},
};

const struct flag_group network_flags = {"Network", network}, request_flags = {"Requests", requests},
                        cache_flags = {"Caches", caches};

static const struct example examples[] = {
    {"sluice serve model.gguf --budget 8G", "Serve this machine, on port 8080."},
    {"sluice serve model.gguf --host 0.0.0.0 --api-key \"$KEY\"",
     "Serve the network, to those with the key."},
    {0},
};

const struct command serve_command = {
    .name = "serve",
    .operand = "[MODEL]",
    .summary = "Serve the OpenAI and Anthropic APIs",
    .description = "Serves a model to chat apps, coding agents and its own web page, within a memory budget. "
                   "SIGTERM or Ctrl-C lets the requests finish and then exits; a second one cancels them.",
    .groups = FLAG_GROUPS(SERVE_FLAGS),
    .check = check,
    .examples = examples,
    .run = serve,
};
