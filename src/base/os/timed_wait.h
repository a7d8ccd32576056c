#include "base/os/thread.h"
