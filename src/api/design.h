#include "api/plan/design.h"
