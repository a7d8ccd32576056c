#include "hub/hub.h"

#include "base/file.h"

char *hub_resolve(const char *name, enum hub_mode mode, const sl_observer *observer, sl_error *error)
{
    (void)mode, (void)observer;
    if (file_exists(name))
        return string_format(error, "%s", name);
    error_set(error, SL_ERROR_NOT_FOUND, "there is no file or folder %s; check the path", name);
    return NULL;
}
