#include "api/sized.h"

#include "base/error.h"

#include <string.h>

bool api_adopt(void *ours, const void *given, const char *name, sl_error *error)
{
    if (!given)
        return true;
    size_t our_size, given_size;
    memcpy(&our_size, ours, sizeof our_size);
    memcpy(&given_size, given, sizeof given_size);
    if (given_size <= sizeof given_size)
        return FAIL(error, SL_ERROR_ARGUMENT, "an %s has no size; start it from its INIT macro", name);
    if (given_size > our_size)
        return FAIL(error, SL_ERROR_ARGUMENT, "an %s comes from a newer sluice.h than library %s; upgrade it",
                    name, sl_version());
    memcpy(ours, given, given_size);
    return true;
}
