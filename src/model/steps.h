#include "model/forward.h"
