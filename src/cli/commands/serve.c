/* sluice serve and sluice web: run the server until a signal comes. */
#include "base/file.h"
#include "cli/args/command.h"
#include "cli/output.h"

#include <curl/curl.h>
#include <errno.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/wait.h>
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

static bool check_server_flags(const struct arguments *arguments, sl_error *error)
{
    const sl_server_options *server = &arguments->server;
    if (arguments->no_model && (arguments->model || arguments->drafter))
        return FAIL_USAGE(error, "--no-model is given with a model; keep one");
    /* An empty key usually comes from an unset shell variable, so the user meant the server to have a key. */
    if (getenv("SLUICE_API_KEY") && !arguments_api_key(arguments) && !server->allow_no_key)
        return FAIL_USAGE(error,
                          "SLUICE_API_KEY is empty; set it to the key, or unset it to serve without one");
    if (server->cache_dir && (server->no_disk_cache || server->no_prefix_cache))
        return FAIL_USAGE(error, "--cache-dir is given for a cache that is switched off; keep one");
    return !arguments->model || speculation_check(arguments, error);
}

static bool serve_check(const struct arguments *arguments, sl_error *error)
{
    if (!arguments->model && !arguments->no_model)
        return FAIL_USAGE(error, "serve needs a model; name one, or start with --no-model");
    return check_server_flags(arguments, error);
}

/* The first signal lets the requests finish, and a second does not. */
static void wait_for_signals(sl_server *server)
{
    while (!signals)
        usleep(WAKE_MICROSECONDS);
    while (signals < 2 && !sl_server_drain(server, WAKE_MICROSECONDS / 1e6)) {
    }
}

static void print_cache_notice(const sl_server_options *options)
{
    if (options->cache_dir)
        fprintf(stderr, "sluice: cached conversations are kept in %s, and outlive the server\n",
                options->cache_dir);
    else if (!options->no_prefix_cache)
        fprintf(stderr, "sluice: cached conversations are kept in %s, and vanish with the server\n",
                options->no_disk_cache ? "memory" : "memory and a temporary file");
}

struct own_page;
static void show_own_page(struct own_page *own, const char *url);

/* Serves until a signal comes. Unless `page` is NULL, it is shown once the server has its model. */
static bool serve_run(const struct arguments *arguments, struct console *console, struct own_page *page,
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
        /* These lines bypass the console, which the server's threads are now using. */
        print_cache_notice(&options);
        fprintf(stderr, "sluice: listening on %s\n", sl_server_url(server));
        if (page)
            show_own_page(page, sl_server_url(server));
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

static const struct flag_group network_flags = {"Network", network}, request_flags = {"Requests", requests},
                               cache_flags = {"Caches", caches};

#define SERVE_FLAGS                                                                                          \
    &network_flags, &request_flags, &cache_flags, &engine_flags, &speculation_flags, &common_flags

const struct command serve_command = {
    .name = "serve",
    .operand = "[MODEL]",
    .summary = "Serve the OpenAI and Anthropic APIs",
    .description = "Serves a model to chat apps, coding agents and its own web page, within a memory budget. "
                   "SIGTERM or Ctrl-C lets the requests finish and then exits; a second one cancels them.",
    .groups = FLAG_GROUPS(SERVE_FLAGS),
    .check = serve_check,
    .examples = {{"sluice serve model.gguf --budget 8G", "Serve this machine, on port 8080."},
                 {"sluice serve model.gguf --host 0.0.0.0 --api-key \"$KEY\"",
                  "Serve the network, to those with the key."}},
    .run = serve,
};

/* sluice web also opens the server's page in a browser.
 *
 * A server without an API key gets a random token, which lets the page load models by path and download them.
 * Other users can read a browser's command line, so the token is not put there. The browser opens a private
 * file instead, which redirects to the page's address with the token in it. */

extern char **environ; /* NOLINT(readability-redundant-declaration): only glibc declares it */

/* Returns NULL where there is no display, since xdg-open would then start a text browser on this terminal. */
static const char *find_browser(void)
{
    const char *named = getenv("BROWSER");
    if (named && *named)
        return named;
#ifdef __APPLE__
    return "open";
#else
    return getenv("DISPLAY") || getenv("WAYLAND_DISPLAY") ? "xdg-open" : NULL;
#endif
}

/* A shell starts the browser in the background, in a process group that Ctrl-C does not reach. */
static bool start_browser(const char *browser, const char *target)
{
    static const char script[] =
        "command -v \"$0\" >/dev/null || exit 1; \"$0\" \"$1\" </dev/null >/dev/null 2>&1 &";
    const char *words[] = {"sh", "-c", script, browser, target, NULL};
    sigset_t all;
    sigfillset(&all);
    posix_spawnattr_t attributes;
    if (posix_spawnattr_init(&attributes) != 0)
        return false;
    posix_spawnattr_setsigdefault(&attributes, &all);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF);
    pid_t shell;
    int status = -1;
    if (posix_spawn(&shell, "/bin/sh", NULL, &attributes, (char *const *)words, environ) == 0)
        waitpid(shell, &status, 0);
    posix_spawnattr_destroy(&attributes);
    return status == 0;
}

/* Browsers refuse wildcard addresses, so those become localhost. */
static struct phrase page_address(const char *url)
{
    bool wildcard = strstr(url, "//0.0.0.0:") || strstr(url, "//[::]:");
    return wildcard ? phrase("http://localhost%s/", strrchr(url, ':')) : phrase("%s/", url);
}

/* `file` leads to the page with its token, or is NULL. */
static void show_page(const struct arguments *arguments, struct phrase page, const char *file)
{
    const char *browser = arguments->no_open ? NULL : find_browser();
    if (browser && start_browser(browser, file ? file : page.text))
        fprintf(stderr, "sluice: opening %s\n", page.text);
    else if (file)
        fprintf(stderr, "sluice: open %s in a browser, or %s to load by path and download too\n", page.text,
                file);
    else
        fprintf(stderr, "sluice: open %s in a browser\n", page.text);
}

enum { TOKEN_BYTES = 16 };

struct own_page {
    const struct arguments *arguments;
    char token[2 * TOKEN_BYTES + 1]; /* in hex; empty if the server has a key */
    struct path_text file;           /* the redirecting file, or empty */
};

static bool make_token(struct own_page *own, sl_error *error)
{
    unsigned char bytes[TOKEN_BYTES];
    if (getentropy(bytes, sizeof bytes) != 0)
        return FAIL(error, SL_ERROR_IO, "cannot make the page's token: %s; set SLUICE_API_KEY instead",
                    strerror(errno));
    for (size_t i = 0; i < sizeof bytes; i++)
        snprintf(own->token + 2 * i, sizeof own->token - 2 * i, "%02x", bytes[i]);
    return true;
}

/* Each port has its own redirecting file, in the user's cache folder. */
static bool find_redirect(const char *server_url, struct path_text *file, sl_error *error)
{
    if (!path_user_folder(USER_CACHE, file, error))
        return false;
    *file = path_format("%s/web/%s.html", file->text, strrchr(server_url, ':') + 1);
    return true;
}

static bool write_redirect(const char *path, const char *link, sl_error *error)
{
    struct output output = {0};
    bool ok = output_make_folder(path_parent(path).text, 0700, error) && output_open(&output, path, error) &&
              (fchmod(fileno(output.stream), 0600) == 0 ||
               FAIL(error, SL_ERROR_IO, "cannot make %s private: %s; set XDG_CACHE_HOME to another folder",
                    path, strerror(errno)));
    if (ok)
        fprintf(
            output.stream,
            "<!doctype html>\n<meta http-equiv=\"refresh\" content=\"0; url=%s\">\n<title>Sluice</title>\n"
            "<a href=\"%s\">Open Sluice</a>\n",
            link, link);
    ok = ok && output_commit(&output, error);
    output_close(&output);
    return ok;
}

static void show_own_page(struct own_page *own, const char *url)
{
    struct phrase page = page_address(url);
    if (!*own->token) {
        show_page(own->arguments, page, NULL);
        return;
    }
    struct phrase link = phrase("%s#token=%s", page.text, own->token);
    sl_error error;
    bool written =
        find_redirect(url, &own->file, &error) && write_redirect(own->file.text, link.text, &error);
    if (!written)
        fprintf(stderr, "sluice: the browser cannot be handed the page's token: %s\n", error.message);
    show_page(own->arguments, page, written ? own->file.text : NULL);
    /* A browser in a sandbox or on another machine cannot read the file, so the link is printed too. It is
     * printed only to a terminal, since anything else may be a log. */
    if (isatty(STDERR_FILENO))
        fprintf(stderr, "sluice: the address with its token is %s\n", link.text);
}

/* A server that has a key needs no token, since the page asks for the key. */
static bool serve_page(const struct arguments *given, struct console *console, sl_error *error)
{
    struct arguments arguments = *given;
    struct own_page own = {.arguments = &arguments};
    if (!arguments_api_key(given)) {
        if (!make_token(&own, error))
            return false;
        arguments.server.admin_token = own.token;
    }
    bool ok = serve_run(&arguments, console, &own, error);
    if (*own.file.text)
        unlink(own.file.text);
    return ok;
}

/* Whether the server there is Sluice. Another program would hardly have a file of this name and type. */
static bool serves_page(const char *url)
{
    char *type = NULL;
    CURL *curl = curl_easy_init();
    if (!curl)
        return false;
    curl_easy_setopt(curl, CURLOPT_URL, phrase("%s/web/sluice.svg", url).text);
    curl_easy_setopt(curl, CURLOPT_NOBODY, 1L);
    curl_easy_setopt(curl, CURLOPT_NOPROXY, "*");
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, 3L);
    if (curl_easy_perform(curl) == CURLE_OK)
        curl_easy_getinfo(curl, CURLINFO_CONTENT_TYPE, &type);
    bool found = type && strcmp(type, "image/svg+xml") == 0;
    curl_easy_cleanup(curl);
    return found;
}

static bool web(const struct arguments *arguments, struct console *console, sl_error *error)
{
    const char *host = arguments->server.host ? arguments->server.host : "127.0.0.1";
    struct phrase running =
        phrase(strchr(host, ':') ? "http://[%s]:%u" : "http://%s:%u", host, arguments->server.port);
    if (!arguments->server.port || !serves_page(running.text))
        return serve_page(arguments, console, error);
    if (arguments->model)
        return FAIL(
            error, SL_ERROR_NETWORK,
            "a server already runs at %s; leave out the model to open its page, or choose another --port",
            running.text);
    fprintf(stderr, "sluice: a server already runs on that port, and keeps its own settings\n");
    struct path_text file;
    bool found = find_redirect(running.text, &file, &(sl_error){0});
    show_page(arguments, page_address(running.text),
              found && access(file.text, R_OK) == 0 ? file.text : NULL);
    return true;
}

static bool web_check(const struct arguments *arguments, sl_error *error)
{
    if (arguments->drafter && !arguments->model)
        return FAIL_USAGE(error, "--drafter is given without a model; name one, or choose both on the page");
    return check_server_flags(arguments, error);
}

static const struct flag browser_flags[] = {
    {"--no-open", NULL, FLAG_SWITCH, ARGUMENT(no_open),
     .help = "Print the page's address, and start no browser."},
    {0},
};

const struct command web_command = {
    .name = "web",
    .operand = "[MODEL]",
    .summary = "Chat, run batches and watch the engine in a browser",
    .description =
        "Starts the server, unless one runs on that port, and opens its page with the program in BROWSER "
        "or else the desktop's. With no model, pick one on the page.",
    .groups = FLAG_GROUPS(FLAG_GROUP("Browser", browser_flags), SERVE_FLAGS),
    .check = web_check,
    .examples = {{"sluice web", "Open the page, and pick a model there."},
                 {"sluice web model.gguf --budget 8G", "Open it with a model loaded, in 8 GiB."}},
    .run = web,
};
