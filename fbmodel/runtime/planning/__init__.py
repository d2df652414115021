"""Make plans: rewrite a method so that the engine reads its weights in place, and have it finish the rest."""
