#include "base/temporary.h"
