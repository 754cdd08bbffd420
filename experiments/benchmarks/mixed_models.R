# Rscript mixed_models.R TABLE.csv PACKAGE FAMILY prints the seconds and the ln evidence of one fit.
# The table has the columns y and g, and inputs whose slopes all vary and correlate.
arguments <- commandArgs(trailingOnly = TRUE)
table <- read.csv(arguments[1])
suppressMessages(library(arguments[2], character.only = TRUE))
inputs <- paste(setdiff(names(table), c("y", "g")), collapse = " + ")
formula <- as.formula(sprintf("y ~ %s + (%s | g)", inputs, inputs))
seconds <- system.time(
  fit <- if (arguments[2] == "glmmTMB") {
    glmmTMB(formula, table, family = arguments[3])
  } else if (arguments[3] == "gaussian") {
    lmer(formula, table, REML = FALSE)
  } else {
    glmer(formula, table, family = arguments[3])
  }
)[["elapsed"]]
# glmmTMB's logLik is NA at a singular covariance, so its objective is read.
cat(seconds, format(if (arguments[2] == "glmmTMB") -fit$fit$objective else as.numeric(logLik(fit)), digits = 12))
