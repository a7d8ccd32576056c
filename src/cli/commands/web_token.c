#include "cli/commands/web_token.h"

#include "base/error.h"
#include "cli/output.h"

#include <errno.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

bool web_token_make(struct web_token *token, sl_error *error)
{
    unsigned char bytes[sizeof token->text / 2];
    if (getentropy(bytes, sizeof bytes) != 0)
        return FAIL(error, SL_ERROR_IO, "cannot make the page's token: %s; set SLUICE_API_KEY instead",
                    strerror(errno));
    for (size_t i = 0; i < sizeof bytes; i++)
        snprintf(token->text + 2 * i, sizeof token->text - 2 * i, "%02x", bytes[i]);
    return true;
}

static bool name_file(struct token_file *file, const char *server_url)
{
    const char *caches = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    bool named = caches && *caches == '/';
    if (!named && !(home && *home))
        return false;
    snprintf(file->path, sizeof file->path, "%s%s/sluice/web/%s.html", named ? caches : home,
             named ? "" : "/.cache", strrchr(server_url, ':') + 1);
    return true;
}

bool token_file_write(struct token_file *file, const char *server_url, const char *link, sl_error *error)
{
    if (!name_file(file, server_url))
        return FAIL(error, SL_ERROR_NOT_FOUND, "there is no cache folder; set HOME or XDG_CACHE_HOME");
    struct token_file folder = *file;
    struct output output = {0};
    bool ok = output_make_folder(dirname(folder.path), 0700, error) &&
              output_open(&output, file->path, error) &&
              (fchmod(fileno(output.stream), 0600) == 0 ||
               FAIL(error, SL_ERROR_IO, "cannot make %s private: %s; set XDG_CACHE_HOME to another folder",
                    file->path, strerror(errno)));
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

void token_file_remove(const struct token_file *file)
{
    if (*file->path)
        unlink(file->path);
}

bool token_file_find(struct token_file *file, const char *server_url)
{
    return name_file(file, server_url) && access(file->path, R_OK) == 0;
}
