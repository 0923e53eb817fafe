"""The MTP head of DeepSeek-V3 and GLM-4.5, which is stored as one more layer of the target."""
